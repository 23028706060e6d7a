import { ApplicationConfig, type ModulesContainer } from "@nestjs/core";
import { type Bus, type Context, type EventDefinition, type Group, LanebusError, type Saga } from "../index.ts";
import { describe } from "../support/describe.ts";
import { invalidOption } from "../support/options.ts";
import { carryCorrelation } from "./correlation.ts";
import { type Provided, usesGlobalEnhancers } from "./decorators.ts";
import { findSubscribers, type Subscriber } from "./discovery.ts";
import { checkEnhancers, enhancerOf } from "./enhancers.ts";
import type { Pausable } from "./lifecycle.ts";
import { findSchedules } from "./schedules.ts";

/** Defines on `bus` those of the application's groups, sagas and schedules that it is to run. */
export function defineGroups(
  bus: Bus,
  modules: ModulesContainer,
  config: ApplicationConfig,
  consume: boolean | readonly string[],
): Pausable[] {
  const subscribers = findSubscribers(modules);
  const handled = carryCorrelation(bus);

  const addHandlers = (group: Group | Saga, subscriber: Subscriber): void => {
    const { type, module } = subscriber;
    // Global enhancers are mostly written for HTTP, and a guard that looks for a login would refuse every event.
    const enhance = enhancerOf(modules, module, usesGlobalEnhancers(type) ? config : new ApplicationConfig());
    for (const { kind, event, method, options } of subscriber.handlers) {
      naming(`${type.name}.${method}`, () => {
        checkEnhancers(type, method, module);
        const call = subscriber.callOf(method, enhance);
        const [target, resolved] = [event as EventDefinition, resolve(options, subscriber)];
        const handle = (data: unknown, ctx: Context): unknown => handled.run(ctx, call, data, ctx);
        if (kind === "on") (group as Group).on(target, handle, resolved);
        else if (kind === "onTimer" && "onTimer" in group)
          group.onTimer(event as string, (ctx) => handle(undefined, ctx));
        else if (kind === "onBatch" && "onBatch" in group) group.onBatch(target, call, resolved);
        else
          throw invalidOption(
            kind === "onTimer" ? "@OnTimer needs @Saga." : "A saga takes one event at a time. Use @On.",
          );
      });
    }
  };

  const schedules = findSchedules(modules);
  const groupNames = [...new Set(subscribers.map(({ group }) => group.name))];
  const chosen = chosenNames([...groupNames, ...schedules.map(({ name }) => name)], consume);
  for (const { place, name, options, event, data } of schedules) {
    if (chosen.has(name)) naming(place, () => bus.schedule(name, options, event, data));
  }

  return groupNames
    .filter((name) => chosen.has(name))
    .map((name) => {
      const members = subscribers.filter(({ group }) => group.name === name);
      const [owner, rival] = members.filter(({ group }) => group.options !== undefined);
      if (owner && rival) {
        throw invalidOption(
          `${owner.type.name} and ${rival.type.name} both give options for group "${name}". Keep one.`,
        );
      }
      const isSaga = members.some(({ group }) => group.isSaga);
      if (isSaga && !members.every(({ group }) => group.isSaga))
        throw invalidOption(`"${name}" is both a group and a saga. Give all of its classes @Saga, or rename one.`);
      const options = owner && resolve(owner.group.options, owner);
      const group = isSaga ? bus.saga(name, options) : bus.group(name, options);
      for (const member of members) addHandlers(group, member);
      return group;
    });
}

/** The stack of a mistake in a decorator shows none of the user's code. */
function naming(place: string, define: () => void): void {
  try {
    define();
  } catch (cause) {
    throw cause instanceof LanebusError ? new LanebusError(cause.code, `${place}: ${cause.message}`, { cause }) : cause;
  }
}

function resolve<Options extends object>(
  options: Provided<Options> | undefined,
  { get }: Subscriber,
): Options | undefined {
  return typeof options === "function" ? options(get) : options;
}

function chosenNames(names: readonly string[], consume: boolean | readonly string[]): Set<string> {
  if (typeof consume === "boolean") return new Set(consume ? names : []);
  for (const name of consume) {
    if (names.includes(name)) continue;
    throw invalidOption(`"consume" names ${describe(name)}, but the groups are: ${names.join(", ") || "none"}.`);
  }
  return new Set(consume);
}
