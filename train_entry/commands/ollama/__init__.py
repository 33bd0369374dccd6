"""Writes the Modelfile with which Ollama serves an export. What it knows of Ollama is from release 0.24."""
