import { unsupported } from "../../../port/errors.ts";

export const STEP = 16;
const LEVELS = 31;
/** A little over a year. */
const LONGEST_DELAY = STEP * (2 ** LEVELS - 1);

/** Each level costs the broker as much as a publish, so a delay may be this much longer if it then needs fewer. */
function slackOf(delay: number): number {
  return Math.min(delay / 32, 256);
}

/** The roundest number of steps within the slack. A longer delay never gets fewer, so it cannot overtake by this. */
function stepsOf(delay: number): number {
  const latest = Math.min(delay + slackOf(delay), LONGEST_DELAY);
  const roundedTo = (unit: number): number => Math.ceil(delay / unit) * unit;
  let unit = STEP;
  while (unit < latest && roundedTo(2 * unit) <= latest) unit *= 2;
  return roundedTo(unit) / STEP;
}

/** The waits that add up to a delay, longest first. */
export function waitsOf(delay: number): number[] {
  if (delay > LONGEST_DELAY) {
    throw unsupported("RabbitMQ", `delay: ${delay}`, `Use ${LONGEST_DELAY} or less, which is 397 days.`);
  }
  const bits = [...stepsOf(delay).toString(2)];
  return bits.flatMap((bit, index) => (bit === "1" ? STEP * 2 ** (bits.length - 1 - index) : []));
}

/** The wait of each level, shortest first. */
export function levelsTo(top: number): number[] {
  return Array.from({ length: LEVELS }, (_, level) => STEP * 2 ** level).filter((wait) => wait <= top);
}

export function headerOf(wait: number): string {
  return `lanebus-wait-${wait}`;
}
