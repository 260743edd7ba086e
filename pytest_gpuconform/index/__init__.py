"""The shipped facts about each vLLM release, and what follows from them for a board. Needs no network and no vLLM."""
