import { defineConfig } from "vite";

export default defineConfig({
  // The hooks are marked "use client", which means nothing without server components.
  build: { rolldownOptions: { checks: { moduleLevelDirective: false } }, chunkSizeWarningLimit: 1500 },
});
