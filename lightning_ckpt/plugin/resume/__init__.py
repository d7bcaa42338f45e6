"""Makes a resumed run the same run: each rank's random state, its place in the data, and its place in the loop."""
