"""All that needs Lightning. It turns Lightning's calls into requests for the engine."""
