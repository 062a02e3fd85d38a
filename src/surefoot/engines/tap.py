from surefoot.engines.gymnasium.slot import GymSlot  # MOVED


def is_method(name: str, slot: GymSlot) -> bool:  # MOVED
    return slot.is_method(name)  # MOVED
