"""Run folders, recipes and what is made from a trained agent."""
