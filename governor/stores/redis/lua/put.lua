put(2)
