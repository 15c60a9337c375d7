"""Protocol buffer classes for TensorFlow's formats, built without TensorFlow or protoc."""

from collections.abc import Mapping
from typing import Any

from ...cache._base import import_extra

Schema = Mapping[str, Mapping[str, tuple[int, str]]]


def message_classes(schema: Schema, *, purpose: str) -> dict[str, Any]:
    """A class for each message of `{"Message": {"field": (number, "type")}}`.

    A type is a scalar ("int64", "bytes") or a message of the schema, after "repeated " if it is a
    list. Write a map as repeated key (1) and value (2) messages, and an enum as "int32". Every
    single field answers `HasField`, and fields left out of the schema are skipped.
    """
    descriptors, pools, factory = (
        import_extra(f"google.protobuf.{module}", extra="tensorflow", purpose=purpose)
        for module in ("descriptor_pb2", "descriptor_pool", "message_factory")
    )
    kinds = descriptors.FieldDescriptorProto
    file = descriptors.FileDescriptorProto(name="millpond.proto", syntax="proto2")
    for message_name, fields in schema.items():
        message = file.message_type.add(name=message_name)
        for name, (number, declared) in fields.items():
            kind = declared.removeprefix("repeated ")
            label = kinds.LABEL_OPTIONAL if kind == declared else kinds.LABEL_REPEATED
            field = message.field.add(name=name, number=number, label=label)
            if kind in schema:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = kinds.Type.Value(f"TYPE_{kind.upper()}")
    pool = pools.DescriptorPool()
    pool.Add(file)
    return {name: factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in schema}
