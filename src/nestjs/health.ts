import type { Bus } from "../index.ts";

/** What Terminus takes from an indicator. */
export type LanebusHealth<Key extends string> = Record<Key, { status: "up" | "down"; problems?: string[] }>;

/** `bus.health()` for `HealthCheckService.check`. It asks nothing of the broker. */
export class LanebusHealthIndicator {
  readonly #bus: Bus;

  constructor(bus: Bus) {
    this.#bus = bus;
  }

  isHealthy<const Key extends string>(key: Key): LanebusHealth<Key> {
    const { ready, problems } = this.#bus.health();
    return { [key]: ready ? { status: "up" } : { status: "down", problems } } as LanebusHealth<Key>;
  }
}
