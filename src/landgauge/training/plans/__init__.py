"""Plans of comparisons: tasks x models x temporal settings x frames x seeds."""
