"""Finds the ground state of an Ising ring with NetKet, from an operator that eggjit compiled. Needs NetKet."""

import netket as nk

from eggjit import operators as op

ring, hilbert = nk.graph.Chain(10), nk.hilbert.Spin(0.5, 10)
space = op.Space.of(hilbert)
bonds = op.term(space, ring.edges(), op.emit(element=lambda a, b: a * b), name="bonds")
field = op.term(space, space.sites, op.emit(op.flip()), name="field")
compiled = op.compile(bonds - op.parameter(space, "h", 1.0) * field)
print(compiled.report)

hamiltonian = compiled.to_netket(hilbert, hermitian=True)
sampler, model = nk.sampler.MetropolisLocal(hilbert), nk.models.RBM(alpha=1)
state = nk.vqs.MCState(sampler, model, n_samples=1024, seed=0, sampler_seed=1)
driver = nk.driver.VMC_SR(hamiltonian, nk.optimizer.Sgd(0.05), diag_shift=0.01, variational_state=state)
driver.run(200, show_progress=False)

print("variational energy", state.expect(hamiltonian).mean.real)
print("exact energy", nk.exact.lanczos_ed(nk.operator.Ising(hilbert, ring, h=1.0))[0])
