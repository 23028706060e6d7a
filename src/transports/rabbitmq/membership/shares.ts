/**
 * The slots of one seat among `seats`. Every instance works out the same shares. They differ by one slot at most, and
 * adding or removing the last seat moves only that seat's slots.
 */
export function shareOf(seat: number, seats: number, slots: number): number[] {
  const shares = [Array.from({ length: slots }, (_, slot) => slot)];
  while (shares.length < Math.min(seats, slots)) {
    const take = (): number =>
      shares.reduce((most, share) => (share.length > most.length ? share : most)).pop() as number;
    shares.push(Array.from({ length: Math.floor(slots / (shares.length + 1)) }, take));
  }
  return shares[seat] ?? [];
}
