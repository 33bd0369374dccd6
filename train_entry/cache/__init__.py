"""The data cache, `data.cache`, through which processes and runs share encoded data."""
