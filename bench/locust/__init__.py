"""Load for any cluster. Importing locust patches the whole process, so other programs use `runner`."""
