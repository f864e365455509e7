"""What client and server both know about Arrow's types and a table's codecs."""
