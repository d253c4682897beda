"""How every key in Redis starts. The braces are a hash tag, which keeps them in one slot."""

KEY_PREFIX = "{ax}:"  # Of the records, which backups cover.
NOT_A_RECORD = "{ax}-"
