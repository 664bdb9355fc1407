def user_warnings(recorded):
    """Leaves out the others, as the garbage collector may report an earlier test's socket at any moment."""
    return [each for each in recorded if each.category is UserWarning]
