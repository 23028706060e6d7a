/** Shorter work shows no bar. */
const BAR_DELAY = 300;

/** Runs `work` with a bar on standard error, if that is a terminal. `total` is asked for only then. */
export async function withProgress<T>(
  label: string,
  total: () => number | Promise<number>,
  work: (advance: (done: number) => void) => Promise<T>,
): Promise<T> {
  if (!process.stderr.isTTY || process.env.TERM === "dumb") return work(() => {});
  const [{ Presets, SingleBar }, size] = await Promise.all([import("cli-progress"), total()]);
  const format = `${label} {bar} {percentage}%  {eta_formatted} left`;
  // With `linewrap` it cuts the line itself, and changes no mode that a kill would leave set.
  const bar = new SingleBar(
    { format, barsize: 30, clearOnComplete: true, linewrap: true, etaBuffer: 50 },
    Presets.shades_classic,
  );
  const startedAt = performance.now();
  let shownAt: number | undefined;
  try {
    return await work((done) => {
      const now = performance.now();
      if (now - startedAt < BAR_DELAY || (shownAt !== undefined && now - shownAt < 100)) return;
      if (shownAt === undefined) bar.start(size, Math.min(done, size));
      else bar.update(Math.min(done, size));
      shownAt = now;
    });
  } finally {
    bar.stop();
  }
}
