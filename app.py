"""The browser demo: `python app.py`."""

from latentmark.app import launch

if __name__ == "__main__":
    launch()
