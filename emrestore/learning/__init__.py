"""Networks, the methods that train them, and the one trainer and tiler."""
