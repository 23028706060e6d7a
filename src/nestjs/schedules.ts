import type { ModulesContainer } from "@nestjs/core";
import { invalidOption } from "../support/options.ts";
import { type ScheduleDeclaration, schedulesOf } from "./decorators.ts";
import { isSingleton, providersOf } from "./discovery.ts";

/** A method with `@Schedule`. */
export interface Scheduled extends ScheduleDeclaration {
  /** Its class and its name. */
  readonly place: string;
  data(due: Date): unknown;
}

export function findSchedules(modules: ModulesContainer): Scheduled[] {
  return [...providersOf(modules)].flatMap(({ wrapper, type, methods }) =>
    methods.flatMap((method) =>
      schedulesOf(type, method).map((declaration) => {
        const place = `${type.name}.${method}`;
        if (!isSingleton(wrapper)) throw invalidOption(`${place} has @Schedule, so its provider must be a singleton.`);
        return {
          ...declaration,
          place,
          data: (due: Date): unknown =>
            Reflect.apply(Reflect.get(wrapper.instance as object, method), wrapper.instance, [due]),
        };
      }),
    ),
  );
}
