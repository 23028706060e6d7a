import { ApplicationConfig, type ModulesContainer } from "@nestjs/core";
import { type Bus, type EventDefinition, type Group, LanebusError } from "../index.ts";
import { describe } from "../support/describe.ts";
import { invalidOption } from "../support/options.ts";
import { carryCorrelation } from "./correlation.ts";
import { type Provided, usesGlobalEnhancers } from "./decorators.ts";
import { findSubscribers, type Subscriber } from "./discovery.ts";
import { checkEnhancers, enhancerOf } from "./enhancers.ts";

/** Defines on `bus` those of the application's groups that it is to consume. */
export function defineGroups(
  bus: Bus,
  modules: ModulesContainer,
  config: ApplicationConfig,
  consume: boolean | readonly string[],
): Group[] {
  const subscribers = findSubscribers(modules);
  const handled = carryCorrelation(bus);

  const addHandlers = (group: Group, subscriber: Subscriber): void => {
    const { type, module } = subscriber;
    // Global enhancers are mostly written for HTTP, and a guard that looks for a login would refuse every event.
    const enhance = enhancerOf(modules, module, usesGlobalEnhancers(type) ? config : new ApplicationConfig());
    for (const { kind, event, method, options } of subscriber.handlers) {
      naming(`${type.name}.${method}`, () => {
        checkEnhancers(type, method, module);
        const call = subscriber.callOf(method, enhance);
        const [target, resolved] = [event as EventDefinition, resolve(options, subscriber)];
        if (kind === "onBatch") group.onBatch(target, call, resolved);
        else group.on(target, (data, ctx) => handled.run(ctx, call, data, ctx), resolved);
      });
    }
  };

  return chosenNames(subscribers, consume).map((name) => {
    const members = subscribers.filter(({ group }) => group.name === name);
    const [owner, rival] = members.filter(({ group }) => group.options !== undefined);
    if (owner && rival) {
      throw invalidOption(`${owner.type.name} and ${rival.type.name} both give options for group "${name}". Keep one.`);
    }
    const group = bus.group(name, owner && resolve(owner.group.options, owner));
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

function chosenNames(subscribers: readonly Subscriber[], consume: boolean | readonly string[]): string[] {
  const names = [...new Set(subscribers.map(({ group }) => group.name))];
  if (typeof consume === "boolean") return consume ? names : [];
  for (const name of consume) {
    if (names.includes(name)) continue;
    throw invalidOption(`"consume" names ${describe(name)}, but the groups are: ${names.join(", ") || "none"}.`);
  }
  return names.filter((name) => consume.includes(name));
}
