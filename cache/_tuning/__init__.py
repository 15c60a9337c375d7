"""From a trace of reads to what each setting would have cost."""
