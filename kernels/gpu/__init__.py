"""Back end `cuda`: torch for memory, Triton for the work. Importing a module here imports both."""
