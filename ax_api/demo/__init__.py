"""The main job: many stateful programs on a few slots, with every reply checked."""
