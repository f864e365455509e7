"""What the tests and benchmarks share: real servers, links, stores and files."""
