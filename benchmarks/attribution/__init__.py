"""How often `why` names the step into which a silent fault was injected."""
