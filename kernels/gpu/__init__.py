"""Back end `cuda`: torch for memory, Triton for the work. Only `driver` and `formats` do without both."""
