from surefoot.agents.evaluation import misfits as misfits  # MOVED
