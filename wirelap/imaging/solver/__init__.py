"""The charge solver behind `Imager`. `window.py` gives the method in outline."""
