"""The model as the engine holds it: loading, shapes, editing and saving."""
