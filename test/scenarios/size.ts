/** With LANEBUS_FULL=1 and a long `--testTimeout`, the slowest scenarios run at a size that takes minutes. */
export const FULL = Boolean(process.env.LANEBUS_FULL);
