"""Projection, back-projection and the filters that go with them."""
