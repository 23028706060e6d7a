import type { DynamicModule, OnApplicationBootstrap, OnApplicationShutdown, OnModuleDestroy } from "@nestjs/common";
import { ModulesContainer } from "@nestjs/core";
import type { Bus, Group } from "../index.ts";
import { ignore } from "../support/async.ts";
import { endsWithin } from "../support/time.ts";

export type Pausable = Pick<Group, "pause">;

/** The steps by which a bus starts and stops with its application. */
export class Lifecycle {
  readonly #bus: Bus;
  readonly #defineGroups: () => Pausable[];
  #groups: Pausable[] = [];
  #stopTimeLeft: number;

  constructor(bus: Bus, defineGroups: () => Pausable[], stopTimeout: number) {
    this.#bus = bus;
    this.#defineGroups = defineGroups;
    this.#stopTimeLeft = stopTimeout;
  }

  /** Has the groups collect what providers publish as they start. */
  async prepare(): Promise<void> {
    this.#groups = this.#defineGroups();
    // `start` tries again, and decides whether a failure matters.
    if (this.#groups.length > 0) await this.#bus.setup().catch(ignore);
  }

  async start(): Promise<void> {
    try {
      await this.#bus.start();
    } catch (error) {
      // Nobody closes an application that failed to start, and the connections would keep its process alive.
      await this.#bus.stop();
      throw error;
    }
  }

  /** The bus stays open, for the requests that have yet to publish. */
  async drain(): Promise<void> {
    const [since, timeout] = [performance.now(), this.#stopTimeLeft];
    // A test bus would measure the timeout on a clock that stands still.
    await endsWithin(timeout, Promise.allSettled(this.#groups.map((group) => group.pause({ timeout }))));
    this.#stopTimeLeft = Math.max(0, timeout - (performance.now() - since));
  }

  stop(): Promise<void> {
    return this.#bus.stop({ timeout: this.#stopTimeLeft });
  }
}

class LanebusLifecycleModule {}

/** Nest lets the requests in flight finish between the last two. */
type Hooks = OnApplicationBootstrap & OnModuleDestroy & OnApplicationShutdown;

function hooksOf(lifecycle: Lifecycle, modules: ModulesContainer): Hooks {
  for (const module of modules.values()) if (module.metatype === LanebusLifecycleModule) module.distance = -1;
  return {
    onApplicationBootstrap: () => lifecycle.start(),
    onModuleDestroy: () => lifecycle.drain(),
    onApplicationShutdown: () => lifecycle.stop(),
  };
}

/**
 * Nest starts modules by their distance from the root, the farthest first, and stops them in reverse. This one is put
 * nearer than the root itself, so that handlers start after every provider, and end before any pool closes.
 */
export const LIFECYCLE_MODULE: DynamicModule = {
  module: LanebusLifecycleModule,
  providers: [{ provide: Symbol("lanebus.hooks"), inject: [Lifecycle, ModulesContainer], useFactory: hooksOf }],
};
