"""From a file, a DataFrame or a dict of arrays to episodes of transitions.

`reading.read_log` opens the table, resolves its `conventions`, and hands them to the `parser`,
which infers nothing. In this package, a row is a line of the user's table, and:

- a *run* is the rows that one environment logged without a gap, over one episode or many;
- a *group* is the rows that share a run and an entry in the episode column;
- a *final* row only holds an episode's last state, and is not a transition;
- a *late* action, reward or flag is logged in the row after the state that its step leaves.
"""
