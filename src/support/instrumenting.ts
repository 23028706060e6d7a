/** What `lanebus/otel` and `lanebus/nestjs` need of a bus, which may be from another copy, and other users do not. */

/** The place of one middleware function: a bus's publishes, or one of its groups. */
export interface Site {
  readonly server: { readonly address: string; readonly port: number } | undefined;
  /** What stands for a type that other software chose, and that may therefore hold an id. */
  templateOf(type: string): string | undefined;
}

const BIND: unique symbol = Symbol.for("lanebus.bind");
const NOWHERE: Site = { server: undefined, templateOf: () => undefined };

/** A function that a bus replaces by `create(site)`, since one middleware may serve several buses. */
export function bySite<Fn extends object>(create: (site: Site) => Fn): Fn {
  return Object.assign(create(NOWHERE), { [BIND]: create });
}

export function atSite<Fn>(fn: Fn, site: Site): Fn {
  return (fn as { [BIND]?: (site: Site) => Fn } | undefined)?.[BIND]?.(site) ?? fn;
}

/** A member of a handler's context: the same object on each call for one delivery. */
export const DELIVERY: unique symbol = Symbol.for("lanebus.delivery");

export function deliveryOf(context: object): object {
  return (context as { [DELIVERY]?: object })[DELIVERY] ?? context;
}

/** A member of a publish's options: the event that it follows from, as if that event's `ctx` were publishing. */
export const CAUSE: unique symbol = Symbol.for("lanebus.cause");
