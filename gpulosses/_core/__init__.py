"""Input rules and kernel dispatch, shared by every family of losses."""
