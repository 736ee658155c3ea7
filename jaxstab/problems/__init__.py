"""Problems: sources of transitions, most of them with exact answers."""
