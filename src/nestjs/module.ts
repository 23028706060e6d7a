import { ConfigurableModuleBuilder, type DynamicModule, Logger, type Provider } from "@nestjs/common";
import { ApplicationConfig, ModulesContainer } from "@nestjs/core";
import { type Bus, type Logger as BusLogger, createBus } from "../index.ts";
import { framesOf } from "../support/describe.ts";
import { invalidOption } from "../support/options.ts";
import { defineGroups } from "./groups.ts";
import { LanebusHealthIndicator } from "./health.ts";
import { LIFECYCLE_MODULE, Lifecycle } from "./lifecycle.ts";
import { LANEBUS, LANEBUS_OPTIONS, type LanebusModuleOptions, lifecycleOptionsOf } from "./options.ts";

function nestLogger(): BusLogger {
  const logger = new Logger("Lanebus");
  const at =
    (level: "warn" | "error") =>
    (details: { err?: Error }, message: string): void =>
      logger[level]([message, ...framesOf(details.err?.cause)].join(""));
  return { warn: at("warn"), error: at("error") };
}

function busOf({ consume: _, stopTimeout: __, logger = nestLogger(), ...options }: LanebusModuleOptions): Bus {
  return createBus({ ...options, logger });
}

function lifecycleOf(
  bus: Bus,
  options: LanebusModuleOptions,
  modules: ModulesContainer,
  config: ApplicationConfig,
): Lifecycle {
  if ([...modules.values()].filter(({ metatype }) => metatype === LanebusModule).length > 1) {
    throw invalidOption("LanebusModule is configured twice. Import it once: every module can then inject its bus.");
  }
  const { consume, stopTimeout } = lifecycleOptionsOf(options);
  return new Lifecycle(bus, () => defineGroups(bus, modules, config, consume), stopTimeout);
}

const PROVIDERS: Provider[] = [
  { provide: LANEBUS, inject: [LANEBUS_OPTIONS], useFactory: busOf },
  { provide: LanebusHealthIndicator, inject: [LANEBUS], useFactory: (bus: Bus) => new LanebusHealthIndicator(bus) },
  {
    provide: Lifecycle,
    inject: [LANEBUS, LANEBUS_OPTIONS, ModulesContainer, ApplicationConfig],
    useFactory: lifecycleOf,
  },
  {
    provide: Symbol("lanebus.preparation"),
    inject: [Lifecycle],
    useFactory: (lifecycle: Lifecycle) => ({ onModuleInit: () => lifecycle.prepare() }),
  },
];

function complete({ imports = [], providers = [], ...definition }: DynamicModule): DynamicModule {
  return {
    ...definition,
    global: true,
    imports: [...imports, LIFECYCLE_MODULE],
    providers: [...providers, ...PROVIDERS],
    exports: [LANEBUS, LanebusHealthIndicator, Lifecycle],
  };
}

const { ConfigurableModuleClass } = new ConfigurableModuleBuilder<LanebusModuleOptions>({
  optionsInjectionToken: LANEBUS_OPTIONS,
})
  .setClassMethodName("forRoot")
  .setFactoryMethodName("createLanebusOptions")
  .setExtras({}, complete)
  .build();

/** Import `forRoot(options)` or `forRootAsync` once. It runs every `@Group`, and gives every module the bus. */
export class LanebusModule extends ConfigurableModuleClass {}
