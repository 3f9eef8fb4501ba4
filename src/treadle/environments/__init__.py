"""What a model acts in: a graded turn, tools, other projects' environments, and agents behind a gateway."""
