"""Records to fine-tune on."""

import json


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
