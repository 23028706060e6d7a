/**
 * The partitions of the instance with this rank. Every instance works out the same shares. They differ by one partition
 * at most, and adding or removing the last rank moves only that rank's partitions.
 */
export function shareOf(rank: number, instances: number, partitions: number): number[] {
  const shares = [Array.from({ length: partitions }, (_, partition) => partition)];
  while (shares.length < Math.min(instances, partitions)) {
    const take = (): number =>
      shares.reduce((most, share) => (share.length > most.length ? share : most)).pop() as number;
    shares.push(Array.from({ length: Math.floor(partitions / (shares.length + 1)) }, take));
  }
  return shares[rank] ?? [];
}
