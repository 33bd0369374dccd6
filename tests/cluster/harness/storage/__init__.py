"""The object stores of the tests, and the proxies through which their requests fail."""
