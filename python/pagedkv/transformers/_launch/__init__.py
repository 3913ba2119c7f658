"""`python -m pagedkv.transformers`: runs a program, and enables each model that it loads.

Servers and training launchers load models in processes of their own, and end them with a signal.
So the program runs as a child, each Python process below it is prepared by `site/sitecustomize.py`,
and the counts live in files that the launcher adds up at the end.
"""
