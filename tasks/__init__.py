"""One file for each task other than question answering. `--task NAME` imports NAME.py and uses its class `Task`."""
