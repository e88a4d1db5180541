"""What a user can learn of a program: explanations, profiles and the HTML page."""
