"""The parts of the disk cache: an entry's file, the folder's size, and entries in memory."""
