"""The code that computes each step of an update. It only calls the library."""
