"""Plans: inputs and feedback that take a learned mechanism to a goal."""
