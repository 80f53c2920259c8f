"""Wire-Cell's frame files: a module for each format, and the reader and writer over them."""
