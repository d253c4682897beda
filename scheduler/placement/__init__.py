"""Who gets which slot, and who leaves to make room. No I/O."""
