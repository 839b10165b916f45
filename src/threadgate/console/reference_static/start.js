// Without a validatorUrl of null, Swagger UI shows a badge from validator.swagger.io.
SwaggerUIBundle({ url: new URL("openapi.json", location.href).href, dom_id: "#reference", validatorUrl: null });
