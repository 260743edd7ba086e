"""pytest's hooks: options, collection, planning, dispatch, recording and xdist."""
