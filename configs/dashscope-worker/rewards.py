async def shortest(trajectories):
    """1 for the shortest replies of a group."""
    lengths = [len(trajectory.completion) for trajectory in trajectories]
    return [float(length == min(lengths)) for length in lengths]
